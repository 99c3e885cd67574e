# With `tpm` rather than the default `auto`, a node whose TPM is missing waits instead of inventing.
seed:
  type: tpm
