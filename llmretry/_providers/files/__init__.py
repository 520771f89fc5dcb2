"""Provider files: one YAML or JSON file that describes one provider."""

from .provider_file import ProviderFile, load

__all__ = ["ProviderFile", "load"]
