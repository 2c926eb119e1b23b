# Planted bugs, for benchmarks/search_quality.py. With `env: {REPAIRED: 1}`, each is repaired.
name: typo_in_handler
tags: [one_point]
run: one_point.py:typo_in_handler
ranks: 3
---
name: last_iteration
tags: [one_point]
run: one_point.py:last_iteration
ranks: 3
---
name: exit_without_cleanup
tags: [one_point]
run: one_point.py:exit_without_cleanup
ranks: 3
---
name: swallowed_error
tags: [one_point]
run: one_point.py:swallowed_error
ranks: 3
expect: {values: {result: {equals: 3}}}
---
name: torn_checkpoint
tags: [one_point]
run: one_point.py:torn_checkpoint
ranks: 3
then: [{run: 'one_point.py:resume', ranks: 1}]
---
name: pointer_before_data
tags: [one_point]
run: one_point.py:pointer_before_data
ranks: 3
then: [{run: 'one_point.py:resume', ranks: 1}]
---
name: stale_lock
tags: [one_point]
run: one_point.py:stale_lock
ranks: 3
then: [{run: 'one_point.py:resume', ranks: 1}]
---
name: torn_emergency_save
tags: [two_faults]
run: two_faults.py:torn_emergency_save
ranks: 3
then: [{run: 'one_point.py:resume', ranks: 1}]
---
name: death_while_rebalancing
tags: [two_faults]
run: two_faults.py:death_while_rebalancing
ranks: 3
---
name: read_before_written
tags: [races]
run: races.py:read_before_written
ranks: 3
---
name: result_before_wait
tags: [races]
run: races.py:result_before_wait
ranks: 3
expect: {values: {result: {equals: 3}}}
---
name: deleted_before_read
tags: [races]
run: races.py:deleted_before_read
ranks: 3
