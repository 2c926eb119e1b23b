"""All that knows the insides of torch.distributed and gloo."""
