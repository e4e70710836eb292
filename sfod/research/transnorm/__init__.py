"""TransNorm under DANN: more weight on the channels that transfer."""
