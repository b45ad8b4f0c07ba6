"""What channels, autograd, codecs and the parameter server have in common."""
