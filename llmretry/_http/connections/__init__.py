"""What we change inside ``requests`` and urllib3: to shut a socket, to be quick, and to record."""
