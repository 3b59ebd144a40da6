"""The conformance cases, one module a topic.

To add a case:

- Use public names only, through `cluster.rpc`, `cluster.autograd`, `cluster.optim` and
  `cluster.errors`. Import no runtime, and never look at the backend's name.
- Stage a race with `cluster.post` and `cluster.wait`, or with `posting_once_waiting`
  where a call blocks. Give a short timeout only to a call that cannot finish. Different
  calls run in no promised order.
- Put a promise that goes beyond torch in a case of its own, so that torch's runtime can
  still check the basic behaviour.
"""
