"""Reading cubins, PTX and fatbins: their kernels, parameters, variables and machine code."""
