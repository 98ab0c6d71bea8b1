"""Media that a request names by URL. The router fetches it once, and engines get its bytes.

An engine would fetch any address, from inside the cluster, and prefill and decode would each do it.
"""
