// The tiled linear kernel, on wgmma.
