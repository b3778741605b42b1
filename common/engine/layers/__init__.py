"""One small class for each kind of layer, written over a back end's ops."""
