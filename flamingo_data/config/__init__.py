"""The native loader, from keywords or from YAML."""
