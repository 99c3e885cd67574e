apiVersion: v2
name: nodepw-agent
description: Keeps each RKE2 or K3s node's password, id and name through reboots and re-imaging
type: application
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.22.0-0"
keywords: [rke2, k3s, node-password]
annotations:
  artifacthub.io/license: Apache-2.0
