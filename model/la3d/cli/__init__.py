"""The `la3d` command line. Parameter names are the released flag names."""
