"""What the jobs that take masks share: pairing, class ids, and their pictures. It is no job."""
