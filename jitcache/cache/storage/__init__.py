"""Where records are kept: the cache folder, bundles and remote servers."""
