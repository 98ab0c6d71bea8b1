"""From a spec to pods, ranks and ports; from desired and observed state to the next step."""
