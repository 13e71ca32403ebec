def observers(engine):
    return ()
