"""Keys, sealing and the protection schemes. The only package that imports `cryptography`."""
