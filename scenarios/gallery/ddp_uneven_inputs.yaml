name: ddp-uneven-inputs
description: The rank with fewer batches reaches the final barrier while its peer reduces gradients.
tags: [gallery, slow]
run: ddp_uneven_inputs.py
preload: [torch._dynamo, torch.distributed.checkpoint]
known_bug:
  fails: [mismatch, hang]
  match: 'rank 0 issued barrier .* rank 1 issued all_reduce'
  link: https://github.com/pytorch/pytorch/issues/38174
---
name: ddp-uneven-inputs-fixed
description: Under join(), the ranks may have unequal numbers of batches.
tags: [gallery, slow]
run: ddp_uneven_inputs.py --fixed
preload: [torch._dynamo, torch.distributed.checkpoint]
