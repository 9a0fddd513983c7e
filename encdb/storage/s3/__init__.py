"""The block store in an S3 bucket."""
