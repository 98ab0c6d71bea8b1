"""The custom resources and the site settings: the one source of `crds/` and the field reference."""
