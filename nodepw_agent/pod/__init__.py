"""What the Helm chart's pod does to its host."""
