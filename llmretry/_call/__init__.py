"""One call: the routing rules, and the runner that drives them."""
