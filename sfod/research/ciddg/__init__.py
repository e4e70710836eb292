"""CIDDG: adversarial alignment of the source domains, class by class."""
