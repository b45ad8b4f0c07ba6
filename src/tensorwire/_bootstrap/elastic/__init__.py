"""How a newcomer finds a running job, applies to it, and gets a link to every member.

    newcomer -> door     version, encrypts, address; again each second, for as long as it waits
    door -> newcomer     refused, or network if it must listen there, with the addresses in use
    member -> newcomer   job, regroups, member, host; once the members have agreed to admit it
    newcomer -> member   wants_roster, if it has none yet
    member -> newcomer   roster, hosts
    newcomer -> member   host
    member -> newcomer   links; the connection then becomes their link

Every member has a door, and the oldest keep theirs in the store. A newcomer applies at each of
those, so one member's death does not lose the application. While it awaits the members' calls,
it asks the doors which of them are lost.
"""
