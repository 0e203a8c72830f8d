"""Every use of torch's private Python API. Look here first when a new release of torch breaks the package."""
