"""The real scheduler and worker ledger on virtual time, with modelled compute, links and faults."""
