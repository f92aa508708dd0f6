<!-- SPDX-License-Identifier: MIT -->
<!-- A made-up host: eight GPUs with PCI alone, in pairs behind switches, and a NIC on each node. -->
<system version="1">
  <cpu numaid="0" affinity="00000000,ffffffff,00000000,ffffffff" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="106">
    <pci busid="0000:18:00.0" class="0x060400" vendor="0x11f8" device="0x4000" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:1a:00.0" class="0x030200" vendor="0x10de" device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="89" rank="0" gdr="1"/>
      </pci>
      <pci busid="0000:1b:00.0" class="0x030200" vendor="0x10de" device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="1" sm="89" rank="1" gdr="1"/>
      </pci>
      <pci busid="0000:1c:00.0" class="0x020700" vendor="0x15b3" device="0x101b" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_0" dev="0" speed="100000" port="1" guid="0xbe00" gdr="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:50:00.0" class="0x060400" vendor="0x11f8" device="0x4000" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:52:00.0" class="0x030200" vendor="0x10de" device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="2" sm="89" rank="2" gdr="1"/>
      </pci>
      <pci busid="0000:53:00.0" class="0x030200" vendor="0x10de" device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="3" sm="89" rank="3" gdr="1"/>
      </pci>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="ffffffff,00000000,ffffffff,00000000" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="106">
    <pci busid="0000:88:00.0" class="0x060400" vendor="0x11f8" device="0x4000" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:8a:00.0" class="0x030200" vendor="0x10de" device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="4" sm="89" rank="4" gdr="1"/>
      </pci>
      <pci busid="0000:8b:00.0" class="0x030200" vendor="0x10de" device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="5" sm="89" rank="5" gdr="1"/>
      </pci>
      <pci busid="0000:8c:00.0" class="0x020700" vendor="0x15b3" device="0x101b" link_speed="16.0 GT/s PCIe" link_width="16">
        <nic>
          <net name="mlx5_1" dev="1" speed="100000" port="1" guid="0xbe01" gdr="1"/>
        </nic>
      </pci>
    </pci>
    <pci busid="0000:c0:00.0" class="0x060400" vendor="0x11f8" device="0x4000" link_speed="16.0 GT/s PCIe" link_width="16">
      <pci busid="0000:c2:00.0" class="0x030200" vendor="0x10de" device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="6" sm="89" rank="6" gdr="1"/>
      </pci>
      <pci busid="0000:c3:00.0" class="0x030200" vendor="0x10de" device="0x26b9" link_speed="16.0 GT/s PCIe" link_width="16">
        <gpu dev="7" sm="89" rank="7" gdr="1"/>
      </pci>
    </pci>
  </cpu>
</system>
