"""How ranks reach each other. None of it is a torch collective, so it cannot pair with one of the script's."""
