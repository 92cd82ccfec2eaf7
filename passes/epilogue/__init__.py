"""The passes that cut an epilogue into subtiles, and spread its work over lanes."""
