"""The fixed logging backend. It imports only the standard library, torch and Lightning."""
