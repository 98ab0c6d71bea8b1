apiVersion: v2
name: ascend-operator
description: Serves language models on Huawei Ascend NPUs from one AscendInferenceService manifest
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"
