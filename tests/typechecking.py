from beartype import BeartypeConf, beartype

# As for a type checker, an int may stand where a float is asked for.
checker = beartype(conf=BeartypeConf(is_pep484_tower=True))
