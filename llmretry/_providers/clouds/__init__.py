"""Bedrock and Vertex: a vendor's protocol at a cloud's paths, with the cloud's credentials."""
