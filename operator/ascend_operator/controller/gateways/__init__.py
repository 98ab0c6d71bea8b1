"""The controller of AscendInferenceGateways. Services are served whether or not it can run."""
