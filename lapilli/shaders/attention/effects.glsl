// What a mask may do to a block of scores: let some be seen, and hide or shift some.
const uint SHOWS = 1, CHANGES = 2;
