"""`aisctl doctor`: `survey` reads the cluster, `checks` judges it, and `values` fits it."""
