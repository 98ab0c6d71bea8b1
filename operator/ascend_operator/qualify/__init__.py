"""The hardware gate behind `aisctl qualify`: one module a step, and the cluster that they use."""
