// The tiled linear kernel.
