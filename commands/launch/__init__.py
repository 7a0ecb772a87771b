"""Multi-process runs under any launcher: topology detection, rendezvous, and failure propagation."""
