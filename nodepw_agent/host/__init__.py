"""The machine underneath: files, mounts, child processes and the TPM."""
