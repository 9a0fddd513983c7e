"""What `Database` and `Host` are made of: the stored format, snapshots of it, searching it and changing it."""
