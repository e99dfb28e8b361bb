"""Training and testing across hospitals that keep their files. docs/sites.md has the protocol and the threat model."""
