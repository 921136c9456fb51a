"""A synthetic pair of inspiratory and expiratory chest CTs, with a known answer."""
