"""A project directory: its layout, configuration, input manifests, stored runs, creation and upgrade."""
