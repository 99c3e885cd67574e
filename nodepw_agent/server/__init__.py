"""The node's side of the cluster: reaching the server, checking, healing and reporting."""
