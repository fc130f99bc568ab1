"""Layout selection and buffer allocation on plain data, with no IR."""
