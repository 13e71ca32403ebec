// For few writes, whose indices along one axis are in `places`: where one goes, unless a later one
// goes there too.
uint place_to_write(uint write, uint count) {
    int index = places_int(write * push.places_step);
    uint place = place_of(index);
    for (uint later = write + 1u; later < count; later++) {
        if (entry_of(places_int(later * push.places_step)) == entry_of(index)) place = NOWHERE;
    }
    return place;
}
