"""How many instances the traffic needs. Nothing here touches a cluster or a clock."""
