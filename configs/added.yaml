# The options added since the first release, by group and name. A user's own file of the same name wins over one of
# these, which is why they are not files themselves: Hydra would find ours first.
{}
