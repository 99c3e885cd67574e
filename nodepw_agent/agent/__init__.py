"""What RKE2, K3s and the kubelet do with their settings and files."""
