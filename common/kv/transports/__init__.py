"""The ways in which pieces' bytes get between a worker and a store. Control stays on gRPC."""
