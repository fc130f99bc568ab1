"""A model of one AWS Trainium core: its dialect, tiler, costs and simulator."""
