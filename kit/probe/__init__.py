"""Runs inside each rank and writes its trace. It imports only the standard library, torch and Lightning."""
