<!-- SPDX-License-Identifier: MIT -->
<!-- A made-up host: eight GPUs on NVSwitch, each sharing a PCI switch with a 400 Gbit/s NIC. -->
<system version="1">
  <cpu numaid="0" affinity="00000000,0000ffff,ffffffff,00000000,0000ffff,ffffffff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:10:00.0" class="0x060400" vendor="0x11f8" device="0x5000" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:12:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="90" rank="0" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_0" dev="0" speed="400000" port="1" guid="0xbe00" gdr="1" coll="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:2c:00.0" class="0x060400" vendor="0x11f8" device="0x5000" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:2e:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="90" rank="1" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:2f:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_1" dev="1" speed="400000" port="1" guid="0xbe01" gdr="1" coll="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:48:00.0" class="0x060400" vendor="0x11f8" device="0x5000" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:4a:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="2" sm="90" rank="2" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:4b:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_2" dev="2" speed="400000" port="1" guid="0xbe02" gdr="1" coll="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:64:00.0" class="0x060400" vendor="0x11f8" device="0x5000" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:66:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="3" sm="90" rank="3" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:67:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_3" dev="3" speed="400000" port="1" guid="0xbe03" gdr="1" coll="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="ffffffff,ffff0000,00000000,ffffffff,ffff0000,00000000" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="143">
    <pci busid="0000:80:00.0" class="0x060400" vendor="0x11f8" device="0x5000" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:82:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="4" sm="90" rank="4" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:83:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_4" dev="4" speed="400000" port="1" guid="0xbe04" gdr="1" coll="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:9c:00.0" class="0x060400" vendor="0x11f8" device="0x5000" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:9e:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="5" sm="90" rank="5" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:9f:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_5" dev="5" speed="400000" port="1" guid="0xbe05" gdr="1" coll="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:b8:00.0" class="0x060400" vendor="0x11f8" device="0x5000" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:ba:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="6" sm="90" rank="6" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:bb:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_6" dev="6" speed="400000" port="1" guid="0xbe06" gdr="1" coll="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:d4:00.0" class="0x060400" vendor="0x11f8" device="0x5000" link_speed="32.0 GT/s PCIe" link_width="16">
      <pci busid="0000:d6:00.0" class="0x030200" vendor="0x10de" device="0x2330" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="7" sm="90" rank="7" gdr="1">
          <nvlink target="0000:05:00.0" count="18" tclass="0x068000"/>
        </gpu>
      </pci>
      <pci busid="0000:d7:00.0" class="0x020700" vendor="0x15b3" device="0x1021" link_speed="32.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_7" dev="7" speed="400000" port="1" guid="0xbe07" gdr="1" coll="1"/>
        </nic>
      </pci>
    </pci>
  </cpu>
</system>
