"""The administrator's side of the cluster, through kubectl."""
